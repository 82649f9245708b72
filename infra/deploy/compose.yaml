# The demo as daemons, with its journal on three Kafka brokers and its files on a shared volume. No port is published.
#   docker compose --file infra/deploy/compose.yaml up --scale rollout=2
name: rollbook

x-kafka-settings: &kafka-settings
  KAFKA_PROCESS_ROLES: broker,controller
  KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
  KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
  KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT
  KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka-1:9093,2@kafka-2:9093,3@kafka-3:9093
  KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
  KAFKA_LOG_DIRS: /var/lib/kafka/data

x-kafka: &kafka
  image: apache/kafka:4.3.2
  restart: unless-stopped
  healthcheck:
    test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "localhost:9092", --list]
    interval: 5s
    timeout: 20s
    retries: 24

x-rollbook: &rollbook
  build: {context: ../.., dockerfile: infra/deploy/Dockerfile}
  volumes: ["runs:/runs"]
  init: true
  environment:
    ROLLBOOK_HOST: 0.0.0.0  # the containers' own network
    HF_HOME: /runs/.models

x-daemon: &daemon
  <<: *rollbook
  restart: on-failure
  stop_grace_period: 40s
  depends_on:
    create: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, wget, --quiet, --output-document=-, "http://localhost:8400/health"]
    start_period: 60s

services:
  kafka-1:
    <<: *kafka
    volumes: ["kafka-1:/var/lib/kafka/data"]
    environment: {<<: *kafka-settings, KAFKA_NODE_ID: 1, KAFKA_ADVERTISED_LISTENERS: "PLAINTEXT://kafka-1:9092"}
  kafka-2:
    <<: *kafka
    volumes: ["kafka-2:/var/lib/kafka/data"]
    environment: {<<: *kafka-settings, KAFKA_NODE_ID: 2, KAFKA_ADVERTISED_LISTENERS: "PLAINTEXT://kafka-2:9092"}
  kafka-3:
    <<: *kafka
    volumes: ["kafka-3:/var/lib/kafka/data"]
    environment: {<<: *kafka-settings, KAFKA_NODE_ID: 3, KAFKA_ADVERTISED_LISTENERS: "PLAINTEXT://kafka-3:9092"}

  create:
    <<: *rollbook
    command: rollbook create rollbook/demo/demo.toml --run /runs/demo --set kafka.brokers=kafka-1:9092,kafka-2:9092,kafka-3:9092
    depends_on:
      kafka-1: {condition: service_healthy}
      kafka-2: {condition: service_healthy}
      kafka-3: {condition: service_healthy}
  serve: {<<: *daemon, command: rollbook serve /runs/demo --port 8400}
  produce: {<<: *daemon, command: rollbook produce /runs/demo --port 8400}
  rollout: {<<: *daemon, command: rollbook rollout /runs/demo --port 8400}
  engine: {<<: *daemon, command: rollbook engine /runs/demo --port 8400}
  trainer: {<<: *daemon, command: rollbook trainer /runs/demo --port 8400}

volumes: {runs: {}, kafka-1: {}, kafka-2: {}, kafka-3: {}}
