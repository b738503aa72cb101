"""`mirrorflow doctor`: what is installed, what is set, and whether workers reach each other."""
