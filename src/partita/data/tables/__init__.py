"""Tables: their schema, their compositions, and their codec."""
