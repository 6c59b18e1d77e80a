{{/* One Valkey pod that only the router reaches. Takes root, component, container, memory and data. */}}
{{- define "ladder.valkey" -}}
{{- $root := .root }}
{{- $metadata := include "ladder.metadata" (list $root (print $root.Release.Name "-" .component)) }}
{{- $selector := include "ladder.selector" (list $root .component) }}
{{- $placement := pick $root.Values.router.pod "nodeSelector" "affinity" "tolerations" "priorityClassName" "imagePullSecrets" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ $metadata }}
spec:
  podSelector: {matchLabels: {{ $selector }}}
  policyTypes: [Ingress]
  ingress:
    - from: [{{ include "ladder.routerPeer" $root }}]
      ports: [{protocol: TCP, port: 6379}]
---
apiVersion: v1
kind: Service
metadata: {{ $metadata }}
spec:
  selector: {{ $selector }}
  ports: [{name: valkey, port: 6379, targetPort: valkey}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {{ $metadata }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {{ $selector }}}
  template:
    metadata: {labels: {{ $selector }}}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      {{- include "ladder.priority" $root | fromJson | merge $placement | toYaml | nindent 6 }}
      securityContext: {fsGroup: 999}
      containers:
        - name: valkey
          image: {{ quote $root.Values.valkey.image }}
          {{- toYaml .container | nindent 10 }}
          ports: [{name: valkey, containerPort: 6379}]
          resources: {requests: {cpu: 100m, memory: {{ .memory }}Mi}, limits: {memory: {{ .memory }}Mi}}
          readinessProbe: {tcpSocket: {port: valkey}, periodSeconds: 10}
          livenessProbe: {tcpSocket: {port: valkey}, periodSeconds: 10, failureThreshold: 6}
          securityContext:
            {{- include "ladder.unprivileged" 999 | nindent 12 }}
            readOnlyRootFilesystem: true
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{{ merge (dict "name" "data") .data | toJson }}]
{{- end }}
