"""What all kernel families share."""
