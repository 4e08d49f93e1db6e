# The pipeline, and an MLflow server on PostgreSQL and S3. See docs/shipping.md.
# Passwords come from docker/.env, which git ignores.
name: lowtail

x-image: &image
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args: [PIP_EXTRA_INDEX_URL]
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-patience: &patience
  interval: 5s
  timeout: 5s
  start_period: 2m

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: mlflow
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?is not set in docker/.env}

services:
  pipeline:
    <<: *image
    profiles: [pipeline] # started by `run`, and not by `up`
    environment:
      MLFLOW_TRACKING_URI: http://mlflow:5000
    volumes:
      - ${LOWTAIL_LOGS:-../data}:/home/lowtail/logs:ro
      - runs:/home/lowtail/runs
    depends_on:
      mlflow: {condition: service_healthy}

  mlflow:
    <<: *image
    entrypoint: [mlflow]
    command:
      - server
      - --host=0.0.0.0
      - --port=5000
      - --workers=1
      - --allowed-hosts=mlflow:5000,localhost:*,127.0.0.1:*
      - --backend-store-uri=postgresql+psycopg2://mlflow@postgres:5432/mlflow
      - --artifacts-destination=s3://artifacts # SeaweedFS makes the bucket at the first upload
    environment:
      <<: *s3-keys
      AWS_EC2_METADATA_DISABLED: "true"
      MLFLOW_S3_ENDPOINT_URL: http://seaweedfs:8333
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      PGPASSWORD: ${POSTGRES_PASSWORD:?is not set in docker/.env}
    ports:
      - 127.0.0.1:${MLFLOW_PORT:-5000}:5000
    networks: [default, storage]
    healthcheck:
      <<: *patience
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:5000/health")
    depends_on:
      postgres: {condition: service_healthy}
      seaweedfs: {condition: service_healthy}
    restart: unless-stopped

  postgres:
    image: postgres:15
    environment:
      POSTGRES_DB: mlflow
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?is not set in docker/.env}
    volumes:
      - database:/var/lib/postgresql/data
    networks: [storage]
    healthcheck:
      <<: *patience
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
    restart: unless-stopped

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1 # the master, volume and filer ask for no password
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=1000
      - -volume.preStopSeconds=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment: *s3-keys
    volumes:
      - artifacts:/data
    networks: [storage]
    healthcheck:
      <<: *patience
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
    restart: unless-stopped

networks:
  storage:
    internal: true

volumes:
  artifacts:
  database:
  runs:
