"""Has a manager for each cache group, which gives sequences the pages or slots of that group's pool."""
