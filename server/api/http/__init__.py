"""What every route shares on the wire: guards, bodies, limits and errors."""
