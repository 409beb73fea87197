# docker compose up cpu, or: docker compose up ascend. The log shows the token.
x-service: &service
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ports: ["${APICHECK_PUBLISH:-127.0.0.1:8000}:8000"]
  environment:
    APICHECK_TOKEN: ${APICHECK_TOKEN:-}
    APICHECK_DEVICE: ${APICHECK_DEVICE:-}
    APICHECK_DUMP_ROOT: /dumps

services:
  cpu:
    <<: *service
    build: .
    volumes:
      - jobs:/data
      - ${DUMPS:-./dumps}:/dumps:ro

  ascend:
    <<: *service
    profiles: [ascend]
    build:
      context: .
      args:
        BASE: ${CANN_IMAGE:-quay.io/ascend/cann:9.0.0-910b-ubuntu22.04-py3.11}
        TORCH: ${TORCH:-}
        TORCH_NPU: ${TORCH_NPU:-2.9.0.post2}
    devices:
      - /dev/davinci0 # one line for each NPU
      - /dev/davinci_manager
      - /dev/devmm_svm
      - /dev/hisi_hdc
    volumes:
      - jobs:/data
      - ${DUMPS:-./dumps}:/dumps:ro
      - /usr/local/dcmi:/usr/local/dcmi:ro
      - /usr/local/bin/npu-smi:/usr/local/bin/npu-smi:ro
      - /usr/local/Ascend/driver/lib64:/usr/local/Ascend/driver/lib64:ro
      - /usr/local/Ascend/driver/version.info:/usr/local/Ascend/driver/version.info:ro
      - /etc/ascend_install.info:/etc/ascend_install.info:ro

volumes:
  jobs:
