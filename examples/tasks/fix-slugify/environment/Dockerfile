FROM base
WORKDIR /app
COPY slugify.py .
