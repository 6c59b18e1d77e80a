# Every kind of rung and every option, for both clouds.
version: 1
deploy:
  name: all
  namespace: serving
  image: registry.example.com/ladder:1
  secret: keys
  router:
    replicas: 3
    storage_class: fast
    annotations: {example.com/owner: search}
    pod: {containers: [{name: router, resources: {limits: {memory: 6Gi}}}]}
  cache: {args: [--loglevel, warning]}
  monitoring: {labels: {release: prometheus}}
  aws: {cluster: prod, ami: ami-0123456789abcdef0}
  tenancy: {editors: [platform@example.com], admission: deny, namespaces: [batch], quota: true, kueue: true}
keys:
  - {name: app, key: ["${APP_KEY}", "${file:/secrets/next-key}"]}
ladders:
  chat:
    rungs:
      - name: h100
        model: org/large
        api_key: "${SERVER_KEY}"
        max_concurrency: 128
        nodes:
          accelerator: nvidia-h100-80gb
          count: 8
          sources: [reservation, on_demand, flex_start, spot]
          zones: [us-central1-a, us-central1-b, us-east-1a]
          reservations: [{name: first, zone: us-central1-a}, {name: second, project: other}, cr-0123456789abcdef0]
          replicas: {min: 1, max: 4}
          args: &tools [--enable-auto-tool-choice, --tool-call-parser=llama3_json]
      - name: tpu
        model: org/large
        nodes: {accelerator: tpu-v6e-slice, topology: 2x4, zones: us-east5-b, reservations: [slices], args: *tools}
      - name: a100
        model: org/medium
        discover: {selector: {app: a100}, namespace: models, port: 9000}
        nodes:
          accelerator: nvidia-tesla-a100
          sources: [reservation, on_demand]
          when_unsatisfiable: ScaleUpAnyway
          active_migration: false
          consolidation_minutes: 90
          replicas: 2
          image: registry.example.com/vllm:1
          args: [--enable-auto-tool-choice, --tool-call-parser, hermes, --max-num-seqs, 64]
          pod:
            priorityClassName: serving
            tolerations: [{key: team, operator: Exists}]
            volumes: [{name: weights, persistentVolumeClaim: {claimName: weights}}]
            containers:
              - name: server
                env: [{name: VLLM_LOGGING_LEVEL, value: WARNING}, {name: RETRIES, value: 3}]
                resources: {requests: {memory: 40Gi}}
                livenessProbe: null
                readinessProbe: {periodSeconds: 2}
      - {name: theirs, discover: {selector: {app: theirs}, namespace: others}}
      - name: hosted
        url: https://api.example.com/v1
        api_key: "${HOSTED_KEY}"
        balanced: true
        headers: {x-team: search}
        body: {set: {store: false, seed: 7, user: "7"}}
      - {name: cpu, kind: local, quantization: q4_0, max_concurrency: 8, stall_timeout_seconds: 45}
      - {name: cached, kind: cache, path: answers.db, max_megabytes: 64}
      - {name: sorry, kind: static, text: "No: costs $${5}\nTry \"later\""}
  Code v2.1:
    rungs:
      - {name: l4, model: org/small, supports: json, nodes: {accelerator: nvidia-l4, count: 2}}
