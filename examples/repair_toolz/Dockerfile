FROM base
WORKDIR /src
COPY . toolz
# The two bugs.
RUN sed -i 's/if predicate(item)/if not predicate(item)/; s/if key in d2/if key not in d2/' toolz/dicttoolz.py
