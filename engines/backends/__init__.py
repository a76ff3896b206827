"""The engines that run a model. Each is imported only when it is chosen."""
