"""The drill's side in the script's process."""
