"""The ops' definitions, and the facade.

The facade turns every spelling of a call into the canonical one, and raises every TypeError and ValueError.
"""
