"""Finding the pattern with the least loss, and reporting on it."""
