"""Layer norm and group norm."""
