"""Users' mask and score functions: tracing one, its derivatives, and running its graph on any library's arrays."""
