"""The job that splits a text classifier between an edge and a cloud."""
