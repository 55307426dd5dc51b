# Kit Agency on one host. Copy .env.example to .env in this folder, fill it in, and run `docker compose up -d --build`.
name: kit-agency

x-process: &process
  image: localhost/kit-agency:local
  pull_policy: never # built here, by `migrate`
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    migrate: {condition: service_completed_successfully}

x-database: &database
  KIT_DATABASE_URL: postgresql://kit:${POSTGRES_PASSWORD:?letters and digits only, since it goes into a URL}@postgres/kit

x-addresses: &addresses
  KIT_GITLAB_URL: ${KIT_GITLAB_URL:?the address of your GitLab}
  KIT_CONSOLE_URL: ${KIT_CONSOLE_URL:-}

services:
  postgres:
    image: docker.io/library/postgres:16-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: kit
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=kit]
      interval: 3s
      retries: 40

  migrate:
    <<: *process
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [migrate]
    restart: "no"
    environment: *database
    depends_on:
      postgres: {condition: service_healthy}

  acceptor:
    <<: *process
    command: [acceptor, --host, 0.0.0.0, --port, "8080"]
    ports: ["${KIT_LISTEN:-127.0.0.1}:8080:8080"]
    environment:
      <<: [*database, *addresses]
      KIT_PUBLIC_URL: ${KIT_PUBLIC_URL:-}
      KIT_WEBHOOK_SECRET: ${KIT_WEBHOOK_SECRET:?any long random text}

  worker:
    <<: *process
    command: [worker]
    # Bubblewrap makes namespaces and mounts /proc, which Docker's default profiles forbid. Each sandbox drops that again.
    security_opt: ["no-new-privileges:true", seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
    volumes: ["data:/var/lib/kit"]
    env_file:
      - {path: worker.env, required: false} # any other setting or model key
    environment:
      <<: [*database, *addresses]
      KIT_GITLAB_TOKEN: ${KIT_GITLAB_TOKEN:?the bot's access token}
      KIT_MODEL: ${KIT_MODEL:-}
      ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:-}
      OPENAI_API_KEY: ${OPENAI_API_KEY:-}

  console:
    <<: *process
    profiles: [console]
    command: [console, --host, 0.0.0.0, --port, "8081"]
    ports: ["${KIT_LISTEN:-127.0.0.1}:8081:8081"]
    environment:
      <<: [*database, *addresses]
      KIT_OAUTH_CLIENT_ID: ${KIT_OAUTH_CLIENT_ID:-}
      KIT_OAUTH_CLIENT_SECRET: ${KIT_OAUTH_CLIENT_SECRET:-}
      KIT_SESSION_SECRET: ${KIT_SESSION_SECRET:-}

volumes:
  postgres:
  data:
