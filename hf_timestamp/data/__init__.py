"""Files to events to timelines to batches."""
