"""A label for each example: one class, several, or a value. Texts are packed where the model allows it."""
