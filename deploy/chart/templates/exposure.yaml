{{- /* A proxy's usual timeout would cut a long answer. The router has deadlines of its own. */}}
{{- $name := include "ladder.router" . }}
{{- $metadata := include "ladder.metadata" (list . $name) | fromYaml }}
{{- $seconds := max 3600 (include "ladder.facts" . | fromJson).longest }}
{{- with .Values.ingress }}
{{- if .enabled }}
{{- $annotations := dict
  "nginx.ingress.kubernetes.io/proxy-read-timeout" (toString $seconds)
  "nginx.ingress.kubernetes.io/proxy-send-timeout" (toString $seconds)
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-body-size" "32m"
  "alb.ingress.kubernetes.io/load-balancer-attributes" (printf "idle_timeout.timeout_seconds=%d" (min $seconds 4000))
  "alb.ingress.kubernetes.io/target-type" "ip"
  "alb.ingress.kubernetes.io/healthcheck-path" "/healthz"
}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{ merge (dict "annotations" (mergeOverwrite $annotations .annotations)) $metadata | toJson }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls: [{secretName: {{ quote .tlsSecret }}, hosts: [{{ required "ingress.tlsSecret needs ingress.host" .host | quote }}]}]
  {{- end }}
  rules:
    - http:
        paths:
          - {path: /v1, pathType: Prefix, backend: {service: {name: {{ $name }}, port: {number: 8000}}}}
      {{- with .host }}
      host: {{ quote . }}
      {{- end }}
{{- if include "ladder.backendConfig" $ }}
---
apiVersion: cloud.google.com/v1
kind: BackendConfig
metadata: {{ toJson $metadata }}
spec: {timeoutSec: {{ $seconds }}}
{{- end }}
{{- end }}
{{- end }}
{{- with .Values.httpRoute }}
{{- if .enabled }}
{{- if not .parentRefs }}{{ fail "httpRoute.parentRefs: name the Gateway, as in [{name: my-gateway}]" }}{{ end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{ toJson $metadata }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches: [{path: {type: PathPrefix, value: /v1}}]
      backendRefs: [{name: {{ $name }}, port: 8000}]
      timeouts: {request: 0s}  # no limit
{{- if $.Capabilities.APIVersions.Has "networking.gke.io/v1/GCPBackendPolicy" }}
---
apiVersion: networking.gke.io/v1
kind: GCPBackendPolicy
metadata: {{ toJson $metadata }}
spec:
  default: {timeoutSec: {{ $seconds }}}
  targetRef: {group: "", kind: Service, name: {{ $name }}}
{{- end }}
{{- end }}
{{- end }}
