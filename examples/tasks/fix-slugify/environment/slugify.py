import re


def slugify(title):
    return re.sub("[^a-z]", "-", title.lower())
