# Deployments for a fleet, on a work pool with one queue for each machine:
#
#   prefect work-pool create rlperf --type process
#   prefect deploy --all --prefect-file deployments/prefect.yaml
#
# Workers run the installed rlperf, so nothing is built, pushed or pulled. Copy the two
# "node-1" entries for each machine that should have a schedule and answer `rlperf trigger`.
name: rlperf
build: null
push: null
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: /

deployments:
  - name: fleet-rlperf # What `rlperf fleet` starts. It makes this one itself if it is missing.
    entrypoint: rlperf_core.flows.deployed.scheduled
    work_pool: { name: rlperf }

  - name: nightly-node-1
    entrypoint: rlperf_core.flows.deployed.scheduled
    parameters: { profile: standard, reason: nightly }
    schedules: [{ cron: "0 2 * * *", timezone: UTC }]
    work_pool: { name: rlperf, work_queue_name: node-1 }

  - name: rerun-node-1
    entrypoint: rlperf_core.flows.deployed.rerun
    work_pool: { name: rlperf, work_queue_name: node-1 }
    triggers:
      - expect: [rlperf.rerun.requested]
        match: { prefect.resource.id: rlperf.machine.node-1 }
        parameters:
          event:
            __prefect_kind: json
            value: { __prefect_kind: jinja, template: "{{ event.id | string | tojson }}" }
          request:
            __prefect_kind: json
            value: { __prefect_kind: jinja, template: "{{ event.payload | tojson }}" }
