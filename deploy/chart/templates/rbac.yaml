{{- /* Takes the root, a namespace or "" for the whole cluster, and the rules. */}}
{{- define "ladder.granted" }}
{{- $root := first . }}{{ $namespace := index . 1 }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
{{- $name := include (eq $namespace $root.Release.Namespace | ternary "ladder.router" "ladder.shared") $root }}
{{- $metadata := dict "name" $name "labels" (include "ladder.labels" $root | fromJson) }}
{{- with $namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules:
  {{- range last . }}
  - {apiGroups: [{{ first . | quote }}], resources: [{{ index . 1 }}], verbs: {{ slice . 2 | toJson }}}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ include "ladder.router" $root }}, namespace: {{ quote $root.Release.Namespace }}}]
{{- end }}

{{- $namespaces := (include "ladder.facts" . | fromJson).namespaces }}
{{- if and .Values.rbac.create $namespaces }}
{{- $events := list "" "events" "list" }}
{{- $clusterWide := list (list "" "nodes" "list" "watch") }}
{{- range $namespaces }}
  {{- include "ladder.granted" (list $ . (list (list "" "pods" "list" "watch") $events)) }}
{{- end }}
{{- if eq .Values.rbac.target "gke" }}
  {{- $clusterWide = append $clusterWide (list "cloud.google.com" "computeclasses" "get") }}
{{- else if eq .Values.rbac.target "karpenter" }}
  {{- $clusterWide = append $clusterWide (list "karpenter.sh" "nodepools" "list") }}
  {{- /* A NodeClaim's events land in `default`. */}}
  {{- if not (has "default" $namespaces) }}{{ include "ladder.granted" (list . "default" (list $events)) }}{{ end }}
{{- end }}
{{- include "ladder.granted" (list . "" $clusterWide) }}
{{- end }}
