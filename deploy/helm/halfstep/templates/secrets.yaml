{{- /* What the cluster has wins, so an upgrade keeps the secrets, also if someone has rotated them. */ -}}
{{- $security := .Values.security -}}
{{- if and $security.enabled (not $security.tlsSecret) }}
{{- $data := dig "data" (dict) (lookup "v1" "Secret" .Release.Namespace (include "halfstep.tlsSecret" .)) }}
{{- if not $data }}
{{- $service := printf "%s-coordinator" (include "halfstep.name" .) }}
{{- $inside := printf "%s.%s" $service .Release.Namespace }}
{{- $names := concat (list "localhost" $service $inside (printf "%s.svc" $inside) (printf "%s.svc.cluster.local" $inside)) $security.extraNames }}
{{- $authority := genCA "Halfstep" 3650 }}
{{- $leaf := genSignedCert $service (concat (list "127.0.0.1" "::1") $security.extraAddresses) $names 3650 $authority }}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "halfstep.metadata" (list . "tls") | nindent 2 }}
type: kubernetes.io/tls
data: {{ toJson $data }}
{{- end }}
{{- if and $security.enabled (not $security.tokenSecret) }}
{{- $data := dig "data" (dict) (lookup "v1" "Secret" .Release.Namespace (include "halfstep.tokenSecret" .)) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "halfstep.metadata" (list . "tokens") | nindent 2 }}
data:
  {{- $holders := list "viewer" "submitter" "worker" }}
  {{- range $security.submitters }}{{ $holders = append $holders (printf "submitter.%s" .) }}{{ end }}
  {{- range uniq $holders }}
  {{ . }}: {{ dig . (randAlphaNum 48 | b64enc) $data | quote }}
  {{- end }}
{{- end }}
