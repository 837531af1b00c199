"""Replicas of a model on Ray Serve, behind OpenAI's API: `serve run tsrun.replicas.deploy:app artifact=PATH`."""
