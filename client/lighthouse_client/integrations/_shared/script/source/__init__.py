"""What can be read in the script's code: which names it uses, which variables it has, and whose code it is."""
