"""Results, and the forms that they are shown in."""
