{{- define "ladder.cacheContainer" -}}
command:
  - sh
  - -c
  - |
    case "$LADDER_CACHE_PASSWORD" in
      ""|*[!A-Za-z0-9._~-]*)
        echo "LADDER_CACHE_PASSWORD must be letters, digits and ._~- only. Try: openssl rand -hex 32" >&2
        exit 2;;
    esac
    exec valkey-server "$@" --requirepass "$LADDER_CACHE_PASSWORD"
  - valkey
args: [--dir, /data, --maxmemory-policy, noeviction, --maxmemory, {{ last . }}mb, --save, "300 1", --stop-writes-on-bgsave-error, "no"]
env:
  - name: LADDER_CACHE_PASSWORD
    valueFrom: {secretKeyRef: {name: {{ include "ladder.secret" (first .) | quote }}, key: LADDER_CACHE_PASSWORD}}
{{- end }}

{{- if .Values.valkey.enabled }}
{{- /* Room for Valkey's own overhead, and then for a snapshot, which can copy every page. */}}
{{- $most := add (div (mul (include "ladder.facts" . | fromJson).megabytes 3) 2) 16 }}
{{- $container := include "ladder.cacheContainer" (list . $most) | fromYaml }}
{{- include "ladder.valkey" (dict "root" . "component" "cache" "container" $container "memory" (add (mul $most 2) 64) "data" (dict "emptyDir" dict)) }}
{{- end }}
