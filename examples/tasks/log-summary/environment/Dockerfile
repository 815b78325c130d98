FROM base
WORKDIR /app
COPY access.txt access.log
