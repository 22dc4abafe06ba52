"""What users read: the report of a step, safe HTML, the words that differ between two texts, and no secret."""
