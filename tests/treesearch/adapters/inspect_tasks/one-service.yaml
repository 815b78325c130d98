services:
  app:
    build: .
    init: true
    user: user
    working_dir: /tmp
    environment: [COLOUR=red]
    network_mode: none
