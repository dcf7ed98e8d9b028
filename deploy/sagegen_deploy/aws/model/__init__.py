"""CreateModel and what it needs: the role, the bundle in S3, and the image in its registry."""
