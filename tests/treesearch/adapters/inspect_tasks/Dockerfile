FROM base
COPY greeting /greeting
