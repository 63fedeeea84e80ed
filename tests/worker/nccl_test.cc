// Collectives between GPUs, with every rank in this process.

#include <future>

#include "tests/kernels/gpu.h"
#include "tests/support/files.h"
#include "worker/engine/replica.h"
#include "worker/tools/self_test.h"

namespace halfstep::testing {
namespace {

using Nccl = GpuTest;

TEST_F(Nccl, RanksOnTheirOwnCardsAndOnASharedOneSum) {
  const std::array gpus = {OpenGpu(0), OpenGpu(1), OpenGpu(0)};
  Must(TryAllReduce(std::array{gpus[0].get(), gpus[1].get()}));
  Must(TryAllReduce(std::array{gpus[0].get(), gpus[2].get()}));
}

TEST_F(Nccl, ACollectiveWhosePeerNeverComesEndsWithTheGeneration) {
  if (Must(CountGpus()) < 2) GTEST_SKIP() << "NCCL needs two GPUs";
  const std::array gpus = {OpenGpu(0), OpenGpu(1)};
  const auto rendezvous =
      std::make_shared<Rendezvous>([](const std::string&, const std::string&) {});
  auto idle =
      std::async(std::launch::async, [&] { return Must(Connect(*gpus[1], rendezvous, 1, 2, "")); });
  const std::unique_ptr<Communicator> communicator = Must(Connect(*gpus[0], rendezvous, 0, 2, ""));
  const std::unique_ptr<Communicator> peer = idle.get();
  auto waiter = std::async(std::launch::async, [&] {
    const Array array = gpus[0]->UploadRow<float>(DType::kF32, std::vector<float>(8));
    communicator->AllReduce(array);
    communicator->Join();
    Must(gpus[0]->Synchronize());
    return communicator->status();
  });
  EXPECT_EQ(waiter.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  rendezvous->Cancel();
  EXPECT_THAT(waiter.get(), FailsWith(StatusCode::kUnavailable, "the generation ended"));
}

TEST_F(Nccl, AStateTransferThatIsCutShortLeavesACurrentReplicaAsItWas) {
  if (!Counters()) GTEST_SKIP() << "only the virtual GPU shows when the transfer has begun";
  const TemporaryFolder folder;
  folder.Write("train.txt", "enough text for one window");
  worker::v1::FormTask form;
  *form.mutable_spec() = ResolvedSpecWith();
  for (const char* key : {"n_layer", "n_embd", "n_head", "n_positions"}) {
    (*form.mutable_spec()->mutable_model()->mutable_config()->mutable_fields())[key]
        .set_number_value(1);
  }
  form.set_volume(folder.path());
  form.set_size(1);
  const std::array gpus = {OpenGpu(0), OpenGpu(1)};
  int32_t fewest_shards = 0;
  const std::unique_ptr<Replica> replica = Must(Replica::Create(*gpus[1], form, fewest_shards));
  const auto rendezvous =
      std::make_shared<Rendezvous>([](const std::string&, const std::string&) {});
  worker::v1::Report report;
  const auto weights = [&] {
    Must(replica->Join(form, rendezvous, "", *report.mutable_formed()));
    worker::v1::Plan plan;
    plan.mutable_export_()->set_staging(folder.path());
    Must(replica->Run(plan, report));
    return folder.Read("model.safetensors");
  };
  const std::string before = weights();

  form.set_keep_replica(true);
  worker::v1::FormTask transfer = form;
  transfer.set_size(2);
  transfer.set_rank(1);
  transfer.set_peer_rank(0);
  const int64_t launches = Counters()->launches;
  auto joined = std::async(std::launch::async, [&] {
    return replica->Join(transfer, rendezvous, "", *report.mutable_formed());
  });
  const std::unique_ptr<Communicator> silent_source = Must(Connect(*gpus[0], rendezvous, 0, 2, ""));
  while (Counters()->launches == launches) std::this_thread::yield();
  rendezvous->Cancel();
  EXPECT_TRUE(absl::IsUnavailable(joined.get()));
  EXPECT_TRUE(weights() == before);
}

TEST_F(Nccl, ASteadyStepOverNcclAllocatesNothingAndWaitsOnce) {
  if (!Counters()) GTEST_SKIP() << "only the virtual GPU counts";
  const auto rendezvous =
      std::make_shared<Rendezvous>([](const std::string&, const std::string&) {});
  const std::string settings = "precision {reduce: 'fp16' reduce_bucket_bytes: 1}";
  std::array ranks = {Rank(kSmallConfig, settings, OpenGpu(0)),
                      Rank(kSmallConfig, settings, OpenGpu(1))};
  std::array<std::unique_ptr<Communicator>, 2> communicators;
  const auto on_both = [](const auto& body) {
    auto other = std::async(std::launch::async, body, 1);
    body(0);
    other.get();
  };
  on_both([&](int rank) {
    communicators[rank] = Must(Connect(ranks[rank].device, rendezvous, rank, 2, ""));
  });
  worker::v1::Trained alone;
  SoloCommunicator solo;
  Must(Rank(kSmallConfig).trainer.Train(Attempt("fp16", 4, 1), kSmallData, solo, alone));
  const auto step = [&](int rank) {
    worker::v1::Trained trained;
    worker::v1::TrainTask task = Attempt("fp16", 4, 1);
    task.set_wants_peak(true);
    Must(ranks[rank].trainer.Train(task, kSmallData, *communicators[rank], trained));
    EXPECT_NEAR(trained.grad_norm(), alone.grad_norm(), 0.01 * alone.grad_norm());
    ranks[rank].trainer.Apply(Step(1, 0));
  };
  on_both(step);
  const virtual_gpu::Counters before = *Counters();
  on_both(step);
  EXPECT_EQ(Counters()->allocations, before.allocations);
  EXPECT_EQ(Counters()->host_waits, before.host_waits + 2);
  EXPECT_GT(Counters()->tensor_core_products, before.tensor_core_products);
}

}  // namespace
}  // namespace halfstep::testing
