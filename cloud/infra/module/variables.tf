variable "name" {
  description = "The environment's name. What the module makes is called tpukernel-NAME."
  type        = string

  validation {
    condition     = can(regex("^[a-z]([a-z0-9-]{0,18}[a-z0-9])?$", var.name))
    error_message = "Use up to 20 lower-case letters, digits and dashes, starting with a letter."
  }
}

variable "project" {
  description = "The id of a Google Cloud project with billing."
  type        = string
}

variable "zone" {
  description = "The zone of the TPUs and their storage. Filestore and CPU nodes go in an AI zone's parent."
  type        = string

  validation {
    condition     = can(regex("^[a-z]+-[a-z]+[0-9]+-(ai[0-9]+)?[a-z]$", var.zone))
    error_message = "A zone is a region and a letter, such as us-west4-a, or an AI zone such as us-central1-ai1a."
  }
}

variable "gke" {
  description = "The cluster and its TPU pools, one for each slice. Null leaves out GKE, for TPU VMs."
  type = object({
    machine_type     = string
    topology         = string
    num_slices       = optional(number, 1)
    spot             = optional(bool, false)
    flex_start       = optional(bool, false)
    scale_to_zero    = optional(bool, false)
    reservation      = optional(string)
    cpu_machine_type = optional(string, "e2-standard-8")
  })

  validation {
    condition     = var.gke == null ? true : can(regex("^[a-z0-9]+-[a-z]+-[148]t$", var.gke.machine_type))
    error_message = "machine_type must be a TPU machine type, such as ct5lp-hightpu-4t."
  }

  validation {
    condition     = var.gke == null ? true : can(regex("^[1-9][0-9]*(x[1-9][0-9]*){1,2}$", var.gke.topology))
    error_message = "topology must have two or three sides, such as 16x16 or 4x4x8."
  }

  validation {
    condition     = var.gke == null ? true : !(var.gke.spot && var.gke.reservation != null)
    error_message = "Spot TPUs can't come from a reservation."
  }

  validation {
    condition     = var.gke == null ? true : !(var.gke.flex_start && (var.gke.spot || var.gke.reservation != null))
    error_message = "Flex-start TPUs are neither spot nor from a reservation."
  }
}

variable "filestore" {
  description = "The NFS share. Null for none."
  type = object({
    gib  = optional(number, 1024)
    tier = optional(string, "BASIC_HDD")
  })
  default = {}
}

variable "data_disk" {
  description = "A disk that every TPU VM reads. Only hyperdisk-ml takes mib_per_s. Null for none."
  type = object({
    gib       = number
    type      = optional(string, "hyperdisk-ml")
    mib_per_s = optional(number, 400)
  })
  default = null
}

variable "data_disk_filled" {
  description = "Labels the data disk as filled. A hyperdisk-ml becomes read-only for good, which lets hosts share it."
  type        = bool
  default     = false
}

variable "fill" {
  description = "While set, a VM holds the data disk and runs this script on it. read_console reads its output."
  type = object({
    script       = string
    max_hours    = optional(number, 24)
    read_console = optional(bool, false)
  })
  default = null
}

variable "ssh_from" {
  description = "IPv4 ranges outside the network that may reach port 22."
  type        = list(string)
  default     = []
}

variable "protect_data" {
  description = "Makes the provider refuse to delete Filestore, the data disk and the bucket. Apply false first to allow it."
  type        = bool
  default     = true
}
