"""What crosses a slow network, and how it is made small."""
