"""Child processes, local or on Ray, and the channels to them."""
