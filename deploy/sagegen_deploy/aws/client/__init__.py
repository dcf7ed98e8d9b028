"""boto3's clients for one account, their errors, and the names and tags of what sagegen makes."""
