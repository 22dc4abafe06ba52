"""Arrow only: digests of rows, cutting by bytes, widening types, embedding media."""
