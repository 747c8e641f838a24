"""Internal: the trackers that `report_to` names. Each is imported only when it is asked for."""
