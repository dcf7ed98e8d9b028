"""CreateModel and what it needs: the role, the bundle in S3, the image and its variables."""
