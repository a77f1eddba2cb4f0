"""A blank worker that loads the layers it is told to and runs steps through them. Internal."""
