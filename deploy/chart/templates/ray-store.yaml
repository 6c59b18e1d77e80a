{{- /* Ray's state, from which a new head pod carries on while the workers serve. */}}
{{- if eq .Values.router.kind "rayservice" }}
{{- $name := print .Release.Name "-ray-store" }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{ include "ladder.metadata" (list . $name) }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.router.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources: {requests: {storage: 10Gi}}
{{- $args := list "--dir" "/data" "--maxmemory-policy" "noeviction" "--protected-mode" "no" "--appendonly" "yes" "--appendfsync" "always" "--save" "" }}
{{- $data := dict "persistentVolumeClaim" (dict "claimName" $name) }}
{{- include "ladder.valkey" (dict "root" . "component" "ray-store" "container" (dict "command" (list "valkey-server") "args" $args) "memory" 512 "data" $data) }}
{{- end }}
