"""Finding mistakes in an environment. Each part reports only what no sound environment does."""
