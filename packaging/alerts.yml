# Alerting rules for Prometheus: add this file to rule_files.
groups:
  - name: farblk
    rules:
      - alert: FarblkScrapeFails
        expr: >-
          up == 0 and on (job, instance)
          (last_over_time(farblk_exports[1d]) or last_over_time(farblk_mappings[1d]))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gives no metrics, so its other alerts are silent."

      - alert: FarblkMappingFails
        expr: farblk_mapping_status{status=~"blocked|failed|failing"} == 1
        labels: {severity: critical}
        annotations:
          summary: "Mapping {{ $labels.mapping }} is {{ $labels.status }}, so its I/O fails."

      - alert: FarblkMappingWaits
        expr: max without (status) (farblk_mapping_status{status=~"starting|waiting|stalled"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The I/O of mapping {{ $labels.mapping }} is waiting."

      - alert: FarblkPathDown
        expr: farblk_mapping_path_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Mapping {{ $labels.mapping }} has lost its path {{ $labels.path }}."

      - alert: FarblkProgramSilent
        expr: farblk_silent_programs > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A farblk program was killed, keeps restarting, or does not answer."

      - alert: FarblkSyncFailed
        expr: farblk_export_sync_error == 1
        labels: {severity: critical}
        annotations:
          summary: "A sync of export {{ $labels.export }} has failed, so writes may be lost."

      - alert: FarblkExportInTrouble
        expr: farblk_export_available == 0 or farblk_export_problem == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The disk of export {{ $labels.export }} is out of reach, full or tampered with."

      - alert: FarblkPoolNearlyFull
        expr: farblk_export_pool_nearly_full == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The pool of export {{ $labels.export }} is nearly full."

      - alert: FarblkExportAtItsLimit
        expr: rate(farblk_limit_wait_seconds_total[5m]) > 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Requests of export {{ $labels.export }} keep waiting for its limits."
