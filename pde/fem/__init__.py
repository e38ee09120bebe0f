"""Problems that are stated as weak forms and solved with FEniCSx."""
