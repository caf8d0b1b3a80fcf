"""Tables as people save them: files become cells, cells become values, and values become a model's inputs."""
