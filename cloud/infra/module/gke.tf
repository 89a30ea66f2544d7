locals {
  sides          = local.on_gke ? [for side in split("x", var.gke.topology) : tonumber(side)] : [1, 1]
  chips          = local.sides[0] * local.sides[1] * try(local.sides[2], 1)
  chips_per_host = local.on_gke ? tonumber(regex("([0-9]+)t$", var.gke.machine_type)[0]) : 1
  hosts          = local.chips / local.chips_per_host

  # tpu7x takes its topology from a workload policy. One host needs no placement at all.
  needs_policy = local.on_gke ? local.hosts > 1 && startswith(var.gke.machine_type, "tpu7x") : false

  # What a host may do is set by its service account's roles.
  scopes = ["https://www.googleapis.com/auth/cloud-platform"]
}

# Regional, because a zonal control plane goes away while it is resized or upgraded, and port forwards with it.
resource "google_container_cluster" "main" {
  count           = local.on_gke ? 1 : 0
  project         = var.project
  name            = local.name
  location        = local.region
  node_locations  = [local.standard_zone]
  network         = google_compute_network.main.id
  subnetwork      = google_compute_subnetwork.main.id
  resource_labels = local.labels

  # Dataplane V2. With Calico, pods would stay at MTU 1460.
  datapath_provider         = "ADVANCED_DATAPATH"
  default_max_pods_per_node = 32

  deletion_protection      = false
  remove_default_node_pool = true
  initial_node_count       = 1

  release_channel {
    channel = "REGULAR"
  }

  # An upgrade replaces the nodes, which ends a slice. In a release channel it can't be switched off, only excluded.
  maintenance_policy {
    maintenance_exclusion {
      exclusion_name = "no-node-upgrades"
      # Any past time will do. One that moved would be a change in every plan.
      start_time = "2025-12-01T00:00:00Z"

      exclusion_options {
        scope             = "NO_MINOR_OR_NODE_UPGRADES"
        end_time_behavior = "UNTIL_END_OF_SUPPORT"
      }
    }

    # The provider keeps exclusions only beside a window. In UTC, for four hours.
    daily_maintenance_window {
      start_time = "03:00"
    }
  }

  ip_allocation_policy {
    cluster_secondary_range_name  = "pods"
    services_secondary_range_name = "services"
  }

  private_cluster_config {
    enable_private_nodes = true
  }

  workload_identity_config {
    workload_pool = local.workload_pool
  }

  addons_config {
    gcs_fuse_csi_driver_config {
      enabled = true
    }

    gcp_filestore_csi_driver_config {
      enabled = true
    }
  }

  # For the default pool, in the minutes before it is removed.
  node_config {
    service_account = google_service_account.hosts.email
    oauth_scopes    = local.scopes
  }

  lifecycle {
    # Once the default pool is gone, GKE reports another pool's here, which would replace the cluster.
    ignore_changes = [node_config]
  }

  depends_on = [google_project_iam_member.hosts]
}

resource "google_container_node_pool" "cpu" {
  count              = local.on_gke ? 1 : 0
  project            = var.project
  name               = "cpu"
  cluster            = google_container_cluster.main[0].id
  node_locations     = [local.standard_zone]
  initial_node_count = 1

  # The cluster's DNS grows with the number of TPU hosts, and runs here.
  autoscaling {
    min_node_count = 1
    max_node_count = 16
  }

  node_config {
    machine_type    = var.gke.cpu_machine_type
    labels          = var.gke.scale_to_zero ? { "tpukernel/tpus-scale-to-zero" = "true" } : {} # For `up`.
    service_account = google_service_account.hosts.email
    oauth_scopes    = local.scopes

    workload_metadata_config {
      mode = "GKE_METADATA"
    }

    kubelet_config {
      single_process_oom_kill = true
    }
  }

  lifecycle {
    ignore_changes = [initial_node_count]
  }

  # The pods have their own roles before they lose the node's.
  depends_on = [google_storage_bucket_iam_member.pods, google_project_iam_member.pods]
}

resource "google_compute_resource_policy" "tpu" {
  count   = local.needs_policy ? 1 : 0
  project = var.project
  name    = "${local.name}-${var.gke.topology}"
  region  = local.region

  workload_policy {
    type                 = "HIGH_THROUGHPUT"
    accelerator_topology = var.gke.topology
  }

  depends_on = [google_project_service.api]
}

resource "google_container_node_pool" "tpu" {
  count   = local.on_gke ? var.gke.num_slices : 0
  project = var.project
  # A slice can't be resized or moved. With its shape and its zone in the name, such a change is a new pool.
  name           = "${var.gke.machine_type}-${var.gke.topology}-${split("-", var.zone)[2]}${count.index}${var.gke.flex_start ? "-flex" : ""}"
  cluster        = google_container_cluster.main[0].id
  node_locations = [var.zone]
  node_count     = var.gke.flex_start || var.gke.scale_to_zero ? null : ceil(local.hosts)
  # So that a lack of quota or capacity shows now.
  initial_node_count = var.gke.scale_to_zero && !var.gke.flex_start ? ceil(local.hosts) : null

  # A slice's hosts come and go together. A flex-start pool is empty until pods ask for it.
  dynamic "autoscaling" {
    for_each = var.gke.flex_start || var.gke.scale_to_zero ? [1] : []
    content {
      min_node_count  = 0
      max_node_count  = ceil(local.hosts)
      location_policy = "ANY"
    }
  }

  dynamic "management" {
    for_each = var.gke.flex_start ? [1] : []
    content {
      auto_repair  = false
      auto_upgrade = true
    }
  }

  dynamic "placement_policy" {
    for_each = local.hosts > 1 ? [1] : []
    content {
      type         = "COMPACT"
      tpu_topology = local.needs_policy ? null : var.gke.topology
      policy_name  = one(google_compute_resource_policy.tpu[*].name)
    }
  }

  node_config {
    machine_type    = var.gke.machine_type
    spot            = var.gke.spot
    flex_start      = var.gke.flex_start ? true : null
    service_account = google_service_account.hosts.email
    oauth_scopes    = local.scopes

    workload_metadata_config {
      mode = "GKE_METADATA"
    }

    gvnic {
      enabled = true
    }

    # When Python runs out of memory, the kernel then kills it alone, and the engine lives to say so.
    kubelet_config {
      single_process_oom_kill = true
    }

    dynamic "reservation_affinity" {
      for_each = var.gke.reservation[*]
      content {
        consume_reservation_type = "SPECIFIC_RESERVATION"
        key                      = "compute.googleapis.com/reservation-name"
        values                   = [reservation_affinity.value]
      }
    }

    dynamic "reservation_affinity" {
      for_each = var.gke.flex_start ? [1] : []
      content {
        consume_reservation_type = "NO_RESERVATION"
      }
    }
  }

  timeouts {
    create = "2h"
    delete = "1h"
  }

  lifecycle {
    precondition {
      condition     = floor(local.hosts) == local.hosts
      error_message = "The topology's chips don't fill a whole number of machines of this type."
    }

    # With a workload policy, GKE fills these in as it sees fit. The pool's name covers a real change.
    ignore_changes = [placement_policy, initial_node_count]
  }

  # TPUs cost most, so they come last: a failure elsewhere then doesn't leave them idle.
  depends_on = [google_container_node_pool.cpu, google_filestore_instance.share, google_compute_router_nat.main]
}
