"""An optimizer's moments in 8 bits."""
