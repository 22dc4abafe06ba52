"""What users read: the report of a step, safe HTML, and the words that differ between two texts."""
