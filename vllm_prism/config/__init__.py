"""Every setting: its declaration, its flag, and where an unset one gets its value."""
