"""What graphedit keeps in Redis. Nothing here imports TensorFlow.

It may import runtime/ and core/. Inside it, imports point from versions/ to rows/ to redis/.
"""
