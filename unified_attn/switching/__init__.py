"""What every patch is made of, whatever its framework: replacing a function, deciding on a call, and counting it."""
