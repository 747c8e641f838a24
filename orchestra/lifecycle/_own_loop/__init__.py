"""What lets a loop of the user's own drive a `LiveRun`."""
